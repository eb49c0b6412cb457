import sys

from atrous._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
