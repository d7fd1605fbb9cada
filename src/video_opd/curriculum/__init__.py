"""The teacher check, and TVDF: choosing samples that the teacher gets right and the student not."""
