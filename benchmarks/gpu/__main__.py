import sys

from benchmarks.gpu.harness import main

if __name__ == "__main__":
    sys.exit(main())
