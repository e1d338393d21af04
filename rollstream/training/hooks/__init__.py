"""The hooks that come with the trainer. `rollstream.training` exports them."""
