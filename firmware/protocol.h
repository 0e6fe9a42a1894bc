/* The line protocol of docs/mirror-board.md. It touches no register, so it also builds for the host. */
#ifndef PROTOCOL_H
#define PROTOCOL_H

#include <stdint.h>

/* Replaces bytes that were lost or misframed. A line that contains it is rejected. */
#define DAMAGED_BYTE 0x00

/* Latches zero and announces the reset. */
void protocol_start(void);

void protocol_receive(uint8_t byte);

#endif
