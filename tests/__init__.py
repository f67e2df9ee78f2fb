import os

# Never the user's own, under pytest or `python -m tests...`. The tests of the cache name a folder.
os.environ["ORTCORE_CACHE_DIR"] = ""
