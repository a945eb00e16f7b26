"""The vision tower as a stage of the engine. `engine/prompt_images.py` has the places of a prompt's images.

`views.py` has the pixels and outputs that the engine holds, `tower.py` chooses what the tower works on, and `gate.py`
has the requests that wait for the tower before they are queued.
"""
