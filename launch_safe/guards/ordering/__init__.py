"""The `main_process_first` guard."""
