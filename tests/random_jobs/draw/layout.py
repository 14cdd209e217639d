"""Draws the `layout`, `bucket` and `transform` sections that suit a task."""


def draw_shape(chance, task):
    fields = [settings for settings in task.fields.values() if settings.get("kind") != "value"]
    has_objective = any("objective" in settings for settings in fields)
    layout = {
        "mode": chance.one_of("pack", "pack", "pad"),
        "length": chance.one_of(16, 24, 32, 64),
        "too_long": chance.choice(task.too_long),
        **chance.some(truncation_side=["left"], pad_side=["left"], pad_to=["length", "longest"], pad_multiple=[3, 8]),
    }
    transform = chance.some(shift=[True])
    if not has_objective:
        transform |= chance.some(dropout=[0.3, 1.0]) | chance.some(0.15, dropout_unit=["step"])
    if layout["mode"] == "pack":
        layout |= chance.some(0.5, algorithm=["best_fit", "first_fit"]) | chance.some(0.2, max_segments=[1, 2, 3])
        if layout["too_long"] == "split" and not has_objective and chance.happens(0.3):
            layout["algorithm"] = "concat"
        elif chance.happens(0.4):
            layout["segment_multiple"] = chance.one_of(2, 4, 8)
        causal = not has_objective and all("role" not in settings for settings in fields)
        if causal and "segment_multiple" not in layout:
            transform |= chance.some(0.2, isolate=[False])
    shape = {"layout": layout, "transform": transform}
    if chance.happens(0.25):
        shape["bucket"] = chance.one_of({"max_tokens": chance.one_of(64, 100)}, {"batch_size": chance.randint(1, 4)})
        shape["bucket"] |= chance.some(0.5, boundaries=[[8], [8, 16]], longest_first=[True])
    return shape
