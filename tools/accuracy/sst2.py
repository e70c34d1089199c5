"""DistilBERT, fine-tuned for the Stanford Sentiment Treebank's binary task."""

import csv
from pathlib import Path

import torch

from tools.accuracy.task import Batch, Task

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = 16
LABELS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1}


def read_sentences(path: Path) -> list[tuple[str, int]]:
    """A sentence, a tab and a label on each line. Empty lines and GLUE's header are skipped."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter="\t", strict=True)
            rows = [(reader.line_num, [c.strip() for c in row if c.strip()]) for row in reader]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not in UTF-8") from None
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: a quote is amiss ({error})") from None
    examples = []
    for line, cells in rows:
        if not cells or (not examples and [c.lower() for c in cells] == ["sentence", "label"]):
            continue
        if len(cells) != 2 or cells[1] not in LABELS:
            raise ValueError(f"{path}, line {line}: expected a sentence, a tab and 0 or 1: {cells}")
        examples.append((cells[0], LABELS[cells[1]]))
    if not examples:
        raise ValueError(f"{path} has no sentences")
    return examples


def load(test: Path, calibration: Path) -> Task:
    calibrating, testing = read_sentences(calibration), read_sentences(test)
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)

    def batches(examples: list[tuple[str, int]]) -> list[Batch]:
        examples = sorted(examples, key=lambda example: len(example[0]))  # For less padding.
        made = []
        for start in range(0, len(examples), BATCH):
            sentences, labels = zip(*examples[start : start + BATCH], strict=True)
            tokens = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
            made.append(((tokens["input_ids"], tokens["attention_mask"]), torch.tensor(labels)))
        return made

    return Task(model, [arguments for arguments, _ in batches(calibrating)], batches(testing))
