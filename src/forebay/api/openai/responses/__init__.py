"""OpenAI's Responses API.

`request.py` has the body. `items.py` and `tools.py` turn its input and its tools into a chat's, `answer.py` turns the
reply into a response, and `store.py` keeps responses for later requests to refer to. `routes.py` joins them.
"""
