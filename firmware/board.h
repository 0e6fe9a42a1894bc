/* The hardware interface that the protocol uses: main.c on the ATmega328P, or a mock when it is fuzzed. */
#ifndef BOARD_H
#define BOARD_H

#include <stdint.h>

#define MAX_MIRRORS 16
#define MAX_ID_LENGTH 8

/* The settings that persist in EEPROM. */
struct identity {
    uint8_t mirror_count;
    char id[MAX_ID_LENGTH + 1];
    uint16_t crc;
};

void board_latch(uint16_t mask);
void board_send(char byte);
void board_load(struct identity *identity);
void board_store(const struct identity *identity);

#endif
