"""The types that the verbs return, their statuses, what `start=` may be, and their JSON form."""
