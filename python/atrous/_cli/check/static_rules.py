"""What KernelBench's static check holds against a CUDA solution before it runs any of it."""

import re

# It reads text and not code: a word in a string counts, and # or // ends a line even there.
_COMMENT = re.compile(r"(?:#|//).*")
_REQUIRED = {
    "has no __global__ kernel": "__global__",
    "calls neither load_inline nor cpp_extension": "load_inline|cpp_extension",
}
_FORBIDDEN = {
    "has try or except": r"\b(?:try|except)\s*:|\bexcept\s+\w",
    "has the word pass": r"\bpass\b",
    "uses threads or processes": (
        r"(?:import|from)\s+threading|threading\.Thread|import\s+multiprocessing"
        r"|multiprocessing\.[A-Z]|concurrent\.futures|PoolExecutor"
    ),
    "makes a tensor subclass": (
        r"class\s.*\((?:torch\.)?Tensor\)|_make_subclass|torch\.Tensor\.__new__"
    ),
    "assigns to a timing function": (
        r"(?:torch\.cuda\.(?:synchronize|Event(?:\.\w+)?)|time\.(?:time|perf_counter))\s*="
    ),
}


def objections(source: str) -> list[str]:
    text = _COMMENT.sub("", source)
    found = [f"the file {fault}" for fault, rule in _REQUIRED.items() if not re.search(rule, text)]
    for fault, rule in _FORBIDDEN.items():
        if match := re.search(rule, text):
            line = text.count("\n", 0, match.start()) + 1
            found.append(f"line {line} {fault}")
    return [f"its static check: {fault}" for fault in found]
