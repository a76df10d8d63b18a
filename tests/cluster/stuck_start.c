// Keeps rank 2 inside MPI_Init_thread, as a driver that never answers does.

#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    while (atoi(getenv("OMPI_COMM_WORLD_RANK")) == 2) {
        if (!getenv("SPIN")) sleep(1);
    }
    return PMPI_Init_thread(argc, argv, required, provided);
}
