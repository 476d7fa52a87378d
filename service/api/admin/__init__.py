"""The /admin routes. The gateway has checked the token."""
