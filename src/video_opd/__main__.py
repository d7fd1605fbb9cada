"""Lets `python -m video_opd`, and so torchrun, run the command line."""

from video_opd.cli import main

if __name__ == "__main__":
    main()
