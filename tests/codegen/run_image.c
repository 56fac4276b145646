/* Load a code image as LoadedCode does, call one routine, and print the floats that it stores.
 *
 * run_image FILE ENTRY COUNT [OFFSET NAME]...   A NAME of "-" stands for the image's own address.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { CAPACITY = 1 << 22 };

int main(int argc, char **argv) {
    char *image = mmap(NULL, CAPACITY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t size = fread(image, 1, CAPACITY, fopen(argv[1], "rb"));
    void *libm = dlopen("libm.so.6", RTLD_NOW);
    for (int i = 4; i < argc; i += 2) {
        void *address = strcmp(argv[i + 1], "-") ? dlsym(libm, argv[i + 1]) : image;
        *(uintptr_t *)(image + atol(argv[i])) += (uintptr_t)address;
    }
    if (mprotect(image, size, PROT_READ | PROT_EXEC)) return 1;
    __builtin___clear_cache(image, image + size);
    float results[64] = {0};
    ((void (*)(float *))(uintptr_t)(image + atol(argv[2])))(results);
    for (int i = 0; i < atoi(argv[3]); i++) printf("%.9g\n", results[i]);
    return 0;
}
