from orthostream_server.cli import main

main(prog_name="orthostream")
