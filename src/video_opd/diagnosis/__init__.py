"""`doctor`: what this machine has, which fast paths work on it, and what to install."""
