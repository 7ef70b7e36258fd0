import sys

from fulmen._cli import main

sys.exit(main())
