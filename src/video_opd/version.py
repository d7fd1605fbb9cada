VERSION = "0.2.0"
ANSWERS_AS_IN = (
    "0.1.0"  # the release since which the same frames get the same answers; stored results go by it
)
