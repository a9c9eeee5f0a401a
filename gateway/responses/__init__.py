"""The Responses API's routes, and responses that outlive their connection and their server.

`routes.py` takes requests. `background.py` runs one background response, committing its events before
anyone sees them. `keeper.py` holds the running ones, and resumes those that another server left.
"""
