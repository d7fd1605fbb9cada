"""The result of `doctor` as text."""

from video_opd.diagnosis.records import Diagnosis


def format_diagnosis(diagnosis: Diagnosis) -> str:
    """Return the machine, its fast paths and any advice, in a form to paste into a bug report."""
    device = f"{diagnosis['device']}: {diagnosis['device_name']}"
    if diagnosis["memory_gb"]:
        device += f", {diagnosis['memory_gb']:.0f} GB"
    if diagnosis["gpus"] > 1:
        device += f", one of {diagnosis['gpus']} GPUs"

    facts = {"device": device, "dtype": diagnosis["dtype"], "system": diagnosis["system"]}
    for name, version in diagnosis["versions"].items():
        facts[name] = version or "not installed"
    readable = [name for name, is_present in diagnosis["codecs"].items() if is_present]
    facts["codecs"] = ", ".join(readable)
    lines = [f"{title:<23} {value}" for title, value in facts.items()]

    lines += ["", f"Fast paths, for {diagnosis['model']}:"]
    for name, result in diagnosis["fast_paths"].items():
        reason = f": {result['reason']}" if result["reason"] else ""
        lines.append(f"  {name:<21} {result['status']}{reason}")

    if diagnosis["advice"]:
        lines += ["", *diagnosis["advice"]]
    return "\n".join(lines)
