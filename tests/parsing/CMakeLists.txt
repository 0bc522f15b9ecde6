isobit_test(parsing isobit_text)
