"""The entry point of `python -m nrsim`."""

from nrsim.cli import main

if __name__ == "__main__":
    main()
