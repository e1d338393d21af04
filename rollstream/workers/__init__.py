"""Hosts any object in a supervised process. Internal; knows nothing of RL.

    user's process              fork server                    worker
    --------------              --------                    ------
    launcher --fork request---> fork ---------------------> serve
    Pool     <--pid, exit code- reaps; kills what is left
    Pool     --request, channel---------------------------> hosted.method(*args)
    Pool     <--------------------------------reply or error
    Pool     <--------------- heartbeat, shared arrays -------> hosted

On Ray, `RayPool` stands in for `Pool`, and the user's column above is a `Relay` actor on each
worker's node.

The fork server imports this package before it imports torch, so this file stays empty.
"""
