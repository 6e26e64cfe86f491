"""The client for asyncio. All of it but runtime.py is also the source of firebreak._sync."""
