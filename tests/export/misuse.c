// Misuses the demo network's export, `net`, in every way, then calls it from threads and a child.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net.h"

enum { COUNT = 64 };

static float pixels[COUNT * 64], expected[COUNT * 10];
static const net_input good_input = {pixels, sizeof pixels, 4, {COUNT, 1, 8, 8}};
static const net_output good_output = {.data = expected, .capacity = sizeof expected};
static net_error error;

static void require(int condition, int line) {
    if (!condition) fprintf(stderr, "line %d: %d, %s\n", line, error.code, error.message), exit(1);
}

#define HOLDS(condition) require(condition, __LINE__)
#define FAILS(call, status, text) \
    HOLDS((call) == NET_##status && error.code == NET_##status && strstr(error.message, text))
#define REFUSED(change, status, text) \
    in = good_input, out = good_output, change, FAILS(net_run(net, &in, &out, &error), status, text)

static void *run_again(void *net) {
    float results[COUNT * 10];
    net_output out = {.data = results, .capacity = sizeof results};
    for (int repeat = 0; repeat < 3; repeat++) {
        HOLDS(net_run(net, &good_input, &out, NULL) == NET_OK);
        HOLDS(!memcmp(results, expected, sizeof results));
    }
    return NULL;
}

int main(int argc, char **argv) {
    net_context *net, *twin;
    net_input in = good_input;
    net_output out = good_output;
    for (int at = 0; at < COUNT * 64; at++) pixels[at] = (float)(at * at % 17);
    HOLDS(argc == 2 && !net_input_info(-1) && !net_output_info(1));
    HOLDS(!strcmp(net_input_info(0)->description, "f32[batch, 1, 8, 8]"));

    FAILS(net_create(NULL, argv[1], 1, &error), BAD_ARGUMENT, "null");
    FAILS(net_create(&net, NULL, 1, &error), BAD_ARGUMENT, "null");
    FAILS(net_create(&net, argv[1], -1, &error), BAD_ARGUMENT, "threads must be from 0 to 1024");
    FAILS(net_create_from_memory(&net, "", 0, 1, &error), BAD_WEIGHTS, "cut short");
    HOLDS(!net && net_create(&net, "", 1, NULL) == NET_BAD_WEIGHTS);
    FAILS(net_run(NULL, &in, &out, &error), BAD_ARGUMENT, "context is null");
    HOLDS(net_create(&net, argv[1], 3, &error) == NET_OK && !error.code && !*error.message);
    FAILS(net_run(net, NULL, &out, &error), BAD_ARGUMENT, "inputs are null");
    FAILS(net_output_sizes(net, &in, NULL, &error), BAD_ARGUMENT, "outputs are null");
    FAILS(net_fork(net, NULL, &error), BAD_ARGUMENT, "null");

    REFUSED(in.rank = 99, BAD_SIZES, "has 4 axes, not 99");
    REFUSED(in.shape[0] = -1, BAD_SIZES, "an axis of size -1");
    REFUSED(in.shape[3] = 9, BAD_SIZES, "must have shape [batch, 1, 8, 8], but has [");
    REFUSED(in.shape[0] = INT64_MAX, BAD_SIZES, "too large");
    REFUSED(in.shape[0] = COUNT + (INT64_C(1) << 61), BAD_SIZES, "too large");
    REFUSED(in.bytes *= 2, BAD_ARGUMENT, "takes 16384 bytes in this shape, but has 32768");
    REFUSED(in.data = NULL, BAD_ARGUMENT, "input 'pixels' is null");
    REFUSED(in.data = (char *)pixels + 1, BAD_ARGUMENT, "not aligned");
    REFUSED(out.data = NULL, BAD_ARGUMENT, "output 'probabilities' is null");
    REFUSED(out.data = pixels + 9, BAD_ARGUMENT, "output 0 shares memory with input 0");
    REFUSED(out.capacity -= 1, BAD_ARGUMENT, "needs 2560 bytes, but has room for 2559");
    HOLDS(out.bytes == sizeof expected && out.rank == 2 && out.shape[0] == COUNT);

    out = good_output;
    HOLDS(net_run(net, &good_input, &out, &error) == NET_OK && expected[0] > 0);
    pid_t child = fork();
    if (!child) run_again(net), net_destroy(net), execlp("true", "true", (char *)NULL);
    int status;
    HOLDS(waitpid(child, &status, 0) == child && status == 0);

    pthread_t threads[4];
    HOLDS(net_fork(net, &twin, &error) == NET_OK);
    for (int at = 0; at < 4; at++) pthread_create(&threads[at], NULL, run_again, at % 2 ? net : twin);
    for (int at = 0; at < 4; at++) pthread_join(threads[at], NULL);
    net_destroy(net);
    run_again(twin);
    net_destroy(twin);
    net_destroy(NULL);
    return 0;
}
