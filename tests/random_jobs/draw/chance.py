"""A seeded source of choices."""

import random

NAMES = [
    *("body", "Answer", "two words", "x-1", "entrée", "größe", "текст", "вопрос", "κείμενο", "文本", "答え"),
    *("질문", "نص", "שאלה", "पाठ", "ข้อความ", "🙂", "naïve", "İşlem", "mô tả"),
]


class Chance(random.Random):
    """Draws the parts of one case."""

    def __init__(self, seed):
        super().__init__(seed)
        self._names = self.sample(NAMES, len(NAMES))

    def name(self):
        """A name in any script, which no earlier call gave."""
        return self._names.pop()

    def happens(self, probability):
        return self.random() < probability

    def one_of(self, *options):
        return self.choice(options)

    def some(self, probability=0.3, **options):
        """Some of the keys, each with one of its values. The others are left to their defaults."""
        return {key: self.choice(values) for key, values in options.items() if self.happens(probability)}
