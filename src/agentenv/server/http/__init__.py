"""HTTP itself: uvicorn, TLS, request bodies and error responses."""
