from importlib.util import find_spec

# TorchRL needs a newer torch than torchxb does, so only the `dev` extra installs it.
collect_ignore_glob = [] if find_spec("torchrl") else ["test_*.py"]
