import sys

from ortcore_cli import main

sys.exit(main())
