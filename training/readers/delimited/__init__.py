"""CSV and its kin, as programs, spreadsheets and ad platforms save them."""
