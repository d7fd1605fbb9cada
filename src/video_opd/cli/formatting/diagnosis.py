"""The result of `doctor` as text."""

from video_opd.diagnosis.records import Diagnosis


def format_diagnosis(diagnosis: Diagnosis) -> str:
    """Return the machine, its fast paths and any advice, in a form to paste into a bug report."""
    device = f"{diagnosis['device']}: {diagnosis['device_name']}"
    if diagnosis["memory_gb"]:
        device += f", {diagnosis['memory_gb']:.0f} GB"
    if diagnosis["gpus"] > 1:
        device += f", one of {diagnosis['gpus']} GPUs"

    facts = {
        "device": device,
        "dtype": diagnosis["dtype"],
        "system": diagnosis["system"],
    }
    for name, version in diagnosis["versions"].items():
        facts[name] = version or "not installed"

    codecs = []
    for name, is_present in diagnosis["codecs"].items():
        if is_present:
            codecs.append(name)
    facts["codecs"] = ", ".join(codecs)

    lines = []
    for title, value in facts.items():
        lines.append(f"{title:<25} {value}")

    lines += ["", f"Fast paths, for {diagnosis['model']}:"]
    for name, result in diagnosis["fast_paths"].items():
        line = f"  {name:<23} {result['status']}"
        if result["reason"]:
            line += f": {result['reason']}"
        lines.append(line)

    if diagnosis["advice"]:
        lines += ["", *diagnosis["advice"]]
    return "\n".join(lines)
