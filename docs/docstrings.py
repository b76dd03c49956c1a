"""Helps the API reference read the package as Python does."""

import re

import griffe


class ReadAsPythonDoes(griffe.Extension):
    def on_instance(self, *, obj, **_):
        # Griffe takes `>>>` for code only under the plural heading.
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_package(self, *, pkg, **_):
        # Where a function shares its name with the module that holds it, Griffe finds the module.
        for name in map(str, pkg.exports or ()):
            found = pkg.members[name]
            if found.is_module and name in found.members:
                pkg.set_member(name, griffe.Alias(name, found.members[name].final_target))
