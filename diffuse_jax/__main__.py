import sys

from diffuse_jax.launch.cli import main

sys.exit(main())
