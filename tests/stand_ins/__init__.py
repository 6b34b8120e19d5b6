"""Models of the vendors' software, written from its documentation and source with every known trap intact.

They show that we call it as documented. They cannot show that the documents are right.
"""
