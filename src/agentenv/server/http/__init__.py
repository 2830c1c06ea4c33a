"""HTTP itself: uvicorn, TLS, request bodies, error responses, monitoring and the proxy."""
