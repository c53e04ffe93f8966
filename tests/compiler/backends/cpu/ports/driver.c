/* Runs one launch of a kernel: `driver MEMORY ADDRESS THREADS`.

   The file MEMORY is mapped at ADDRESS, starts with the kernel's words, and keeps its results.
   The linker makes `kernel` another name of the function under test. */

#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef WINDOWS
__attribute__((ms_abi))
#endif
void kernel(void *words);

/* Returns the thread's rounding and flush-to-zero bits. */
static unsigned long float_mode(void) {
#ifdef __aarch64__
    unsigned long mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
#else
    return __builtin_ia32_stmxcsr() & ~63u;
#endif
}

static void *run(void *words) {
    unsigned long before = float_mode();
    kernel(words);
    assert(float_mode() == before);
    return NULL;
}

int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDWR), threads = atoi(arguments[3]);
    void *words = (void *)atol(arguments[2]);
    size_t size = lseek(file, 0, SEEK_END);
    assert(mmap(words, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) == words);
    pthread_t team[threads];
    for (int k = 0; k < threads; k++) assert(pthread_create(&team[k], NULL, run, words) == 0);
    for (int k = 0; k < threads; k++) pthread_join(team[k], NULL);
    return 0;
}
