"""The measurements behind `fastrpn bench`: each one times fastrpn and its peer in turn, on the same inputs."""
