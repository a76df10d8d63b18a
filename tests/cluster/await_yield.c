// Preloaded into a rank, this spins in its first all-reduce until something makes the thread yield.
#include <mpi.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static volatile int yielded;

int sched_yield(void) {
  yielded = 1;
  return syscall(SYS_sched_yield);
}

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  static int calls;
  if (calls++ == 0) {
    for (yielded = 0; !yielded;) {}
    fputs("gave way\n", stderr);
  }
  return PMPI_Allreduce(from, to, count, type, op, comm);
}
