from tests.deploy.browser import chromium, page

__all__ = ["chromium", "page"]
