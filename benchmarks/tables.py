"""Printing results as Markdown, ready for the docs."""

import platform

import torch


def print_table(rows):
    print("\n| " + " | ".join(rows[0]) + " |\n|" + "---|" * len(rows[0]))
    for row in rows:
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)


def hardware():
    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"torch {torch.__version__}, Python {platform.python_version()}, {torch.get_num_threads()} thread(s){card}"
