"""The placeholders in a site file's options and command lines."""

import re

PLACEHOLDER = re.compile(r"\{(\w+)\}")
