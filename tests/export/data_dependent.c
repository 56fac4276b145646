// Calls an export, `net`, whose outputs are the positive elements of its input and their negation.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

static net_error error;

static void require(int condition, int line) {
    if (!condition) fprintf(stderr, "line %d: %d, %s\n", line, error.code, error.message), exit(1);
}

#define HOLDS(condition) require(condition, __LINE__)

int main(int argc, char **argv) {
    float x[5] = {1, -2, 3, 0, 5}, kept[3], negated[5];
    net_input input = {x, sizeof x, 1, {5}};
    net_output outputs[2] = {{.data = kept, .capacity = 8}, {.data = negated, .capacity = 20}};
    net_context *net;
    HOLDS(argc == 2 && !net_create(&net, argv[1], 1, &error));

    HOLDS(!net_output_sizes(net, &input, outputs, &error));
    HOLDS(outputs[0].shape[0] == -1 && outputs[0].bytes == 0 && outputs[1].bytes == 20);
    HOLDS(net_run(net, &input, outputs, &error) == NET_BAD_ARGUMENT);
    HOLDS(strstr(error.message, "needs 12 bytes") && outputs[0].shape[0] == 3);
    outputs[0].capacity = outputs[0].bytes;
    HOLDS(!net_run(net, &input, outputs, &error) && kept[1] == 3 && kept[2] == 5);
    outputs[0].data = negated + 2;
    HOLDS(net_run(net, &input, outputs, &error) == NET_BAD_ARGUMENT);
    HOLDS(strstr(error.message, "shares memory") != NULL);

    memset(outputs, 0, sizeof outputs);
    HOLDS(!net_run_realloc(net, &input, outputs, &error));
    HOLDS(outputs[0].capacity == 12 && !memcmp(outputs[0].data, kept, 12));
    x[1] = 2;
    HOLDS(!net_run_realloc(net, &input, outputs, &error) && outputs[0].shape[0] == 4);
    HOLDS(((float *)outputs[0].data)[1] == 2 && ((float *)outputs[1].data)[1] == -2);
    memset(x, 0, sizeof x);
    HOLDS(!net_run_realloc(net, &input, outputs, &error));
    HOLDS(outputs[0].shape[0] == 0 && outputs[0].bytes == 0 && outputs[0].capacity == 16);

    // An output's buffer that is also the input must not be freed under it.
    input.data = outputs[1].data, outputs[1].capacity = 4;
    HOLDS(net_run_realloc(net, &input, outputs, &error) == NET_BAD_ARGUMENT);
    HOLDS(strstr(error.message, "shares memory with input 0") && input.data == outputs[1].data);
    free(outputs[0].data), free(outputs[1].data);
    net_destroy(net);
    return 0;
}
