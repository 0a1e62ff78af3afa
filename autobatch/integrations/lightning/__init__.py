"""The Lightning callback, for either package name. Lightning's private names stay in this folder."""
