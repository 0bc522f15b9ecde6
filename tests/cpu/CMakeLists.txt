isobit_test(cpu isobit_cpu)
