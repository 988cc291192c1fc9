/* Runs each instruction from standard input on this processor, and writes the state after it. */
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

struct __attribute__((packed)) state {
    uint64_t general[16], flags, faulted;
    uint32_t vector[16][8];
    uint8_t code[32], data[1024];
} state;
uint8_t *code;
static sigjmp_buf recover;

static void fault(int signal) { siglongjmp(recover, 1); }

#define GENERAL(f) f(rax, 0) f(rcx, 1) f(rdx, 2) f(rbx, 3) f(rbp, 5) f(rsi, 6) f(rdi, 7) \
    f(r8, 8) f(r9, 9) f(r10, 10) f(r11, 11) f(r12, 12) f(r13, 13) f(r14, 14) f(r15, 15)
#define LOAD(name, n) "mov state+8*" #n "(%rip), %" #name "\n"
#define SAVE(name, n) "mov %" #name ", state+8*" #n "(%rip)\n"
#define EACH ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
void execute(void);
__asm__(".text\nexecute:\n.irp r,rbx,rbp,r12,r13,r14,r15\npush %\\r\n.endr\n"
        EACH "vmovups state+144+32*\\n(%rip), %ymm\\n\n.endr\n"
        "push state+128(%rip)\npopf\n" GENERAL(LOAD) "call *code(%rip)\n" GENERAL(SAVE) "pushf\npop state+128(%rip)\n"
        EACH "vmovups %ymm\\n, state+144+32*\\n(%rip)\n.endr\n"
        "vzeroupper\n.irp r,r15,r14,r13,r12,rbp,rbx\npop %\\r\n.endr\nret\n");

int main(void) {
    int shared = MAP_PRIVATE | MAP_ANONYMOUS;
    uint8_t *data = mmap((void *)DATA, 4096, PROT_READ | PROT_WRITE, shared | MAP_FIXED_NOREPLACE, -1, 0);
    code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, shared, -1, 0);
    if (data == MAP_FAILED || code == MAP_FAILED) return 1;
    int signals[] = {SIGILL, SIGSEGV, SIGFPE, SIGBUS};
    for (int i = 0; i < 4; i++) sigaction(signals[i], &(struct sigaction){.sa_handler = fault}, 0);
    while (fread(&state, sizeof state, 1, stdin)) {
        memcpy(code, state.code, sizeof state.code);
        memcpy(data, state.data, sizeof state.data);
        if (sigsetjmp(recover, 1)) state.faulted = 1;
        else execute();
        memcpy(state.data, data, sizeof state.data);
        fwrite(&state, sizeof state, 1, stdout);
    }
    return 0;
}
