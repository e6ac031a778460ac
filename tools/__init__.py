"""Commands that work on any script's runs. Each is `python tools/NAME.py` or `plainrl NAME`."""
