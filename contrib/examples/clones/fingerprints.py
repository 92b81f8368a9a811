"""Reading Python files, and reducing each function to a fingerprint that ignores its names."""

import ast
import hashlib
import os
import threading
import warnings
from pathlib import Path

from jianmu_core import SetupError

SMALLEST_FUNCTION = 40
"""In nodes of the syntax tree. Smaller functions are alike by chance."""
LARGEST_FILE = 5 * 1024 * 1024
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
# Silencing the parser's warnings changes a setting of the whole process.
_one_parse_at_a_time = threading.Lock()


def list_files(folder):
    """The Python files under *folder*, and the subfolders that could not be listed."""
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise SetupError(f"{folder} is not a folder. Give the folder to scan as the task.")
    files, errors = [], []
    for parent, folders, names in os.walk(root, onerror=errors.append):
        folders[:] = [name for name in folders if name[0] != "." and name not in _SKIPPED_FOLDERS]
        inside = Path(parent).relative_to(root)
        files += [(inside / name).as_posix() for name in names if name.endswith(".py")]
    unreadable = {os.path.relpath(error.filename, root): error.strerror for error in errors}
    return {"root": str(root), "files": sorted(files), "unreadable": unreadable}


def scan_file(root, file):
    """Each function's fingerprint, length and place, or the reason why the file cannot be read."""
    try:
        functions = [
            [fingerprint, node.end_lineno - node.lineno + 1, f"{file}:{node.lineno} {node.name}"]
            for node in _functions(_parse(Path(root, file)))
            if (fingerprint := _fingerprint(node))
        ]
    except OSError as error:
        return {"functions": [], "problem": error.strerror}
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return {"functions": [], "problem": f"{type(error).__name__}: {error}"}
    return {"functions": functions, "problem": None}


def _parse(path):
    if path.stat().st_size > LARGEST_FILE or not path.is_file():
        raise ValueError(f"not a regular file of at most {LARGEST_FILE // 2**20} MB")
    source = path.read_bytes()
    with _one_parse_at_a_time, warnings.catch_warnings(action="ignore"):
        return ast.parse(source, path.name)


def _functions(node):
    """The outermost functions, since a copied function's inner ones are copies too."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _functions(child)


def _fingerprint(function):
    """A hash of the function's code, without its name, docstring and local variables' names."""
    body = function.body[1:] if ast.get_docstring(function) is not None else function.body
    nodes = [node for part in (function.args, *body) for node in ast.walk(part)]
    if len(nodes) < SMALLEST_FUNCTION:
        return None
    local_names = {function.name: 0}
    for node in nodes:
        if isinstance(node, ast.arg):
            local_names.setdefault(node.arg, len(local_names))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            local_names.setdefault(node.id, len(local_names))
    tokens = [_token(node, local_names) for node in nodes]
    return hashlib.blake2b(ascii(tokens).encode(), digest_size=8).hexdigest()


def _token(node, local_names):
    """What one node contributes: its kind, and its fields apart from the nodes below it."""
    if isinstance(node, ast.Name | ast.arg):
        name = node.id if isinstance(node, ast.Name) else node.arg
        return local_names.get(name, name)
    values = [getattr(node, field, None) for field in node._fields]
    return type(node).__name__, [
        len(value) if isinstance(value, list) else isinstance(value, ast.AST) or value
        for value in values
    ]
