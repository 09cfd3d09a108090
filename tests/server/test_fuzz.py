import random

from tests.server.fuzz import assert_no_server_error


def test_no_request_gets_a_server_error(server):
    assert_no_server_error(server, random.Random(0), 3000)
