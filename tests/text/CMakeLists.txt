isobit_test(text isobit_text)
