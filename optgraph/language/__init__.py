"""The language in which every optimizer's rule is written, ours and a user's alike."""
