"""Many nodes as one: who is there, who has what, and where a new sandbox goes."""
