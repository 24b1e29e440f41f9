"""Files and pickles. docs/format.md describes them."""
